"""The figures of the lectures by Zdeněk Kasner, Thang Vu and Sara Pohland.

Each is a function that returns a Sheet. Its arguments are what a user can change, and its
docstring is its line in the list.
"""
