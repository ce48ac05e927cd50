"""Expressions: parsed by `syntax`, compiled to steps by `compiler`, and interpreted from the table in `operations`."""
