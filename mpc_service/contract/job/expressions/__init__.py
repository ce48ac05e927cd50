"""Expressions: parsed by `syntax`, turned into steps by `compiler`, and interpreted from the table in `operations`."""
