"""Stream archives through an exported model."""
