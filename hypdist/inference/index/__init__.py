"""An export's index, which finds a row's best classes without scoring them all.

    rows ─encode→ points ─search→ a shortlist ─score exactly→ best classes

Those steps are `encoding`, `search` and `scoring`, and `ranking` joins them. They work in NumPy, on the types
of `host`. `building` makes an index, and tunes and measures it on `queries`. `files` stores it.
"""
