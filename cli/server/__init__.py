"""The language server. Only `protocol` knows pygls."""
