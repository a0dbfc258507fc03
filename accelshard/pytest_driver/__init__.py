"""The parts of `accelshard pytest` that run outside pytest, and so must not import it."""
