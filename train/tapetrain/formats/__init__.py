"""From files, or a dict of arrays, to columns of examples. `recognising.FORMATS` lists the formats."""
