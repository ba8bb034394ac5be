"""Which GPU does a session get, and how many bytes?"""
