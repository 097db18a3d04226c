"""Seeded traffic in exact mode: a request in a crowd must give the bits that it gives alone, with nothing reused."""
