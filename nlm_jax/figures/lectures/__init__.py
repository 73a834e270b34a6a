"""The figures of the lectures by Zdeněk Kasner, Thang Vu and Sara Pohland.

Every function here that returns a Sheet is one, and is listed in the order of the code. Its
arguments are what a user can change, and its docstring is its line in the list.
"""
