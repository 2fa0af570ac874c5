"""Picture files. A folder of them is a table of paths and labels, and a column of paths becomes an array of pixels."""

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif")
# These are listed too, so that they are refused by name rather than passed over.
UNREAD_SUFFIXES = (".tif", ".tiff", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".dcm")


def is_a_picture(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, *UNREAD_SUFFIXES))
