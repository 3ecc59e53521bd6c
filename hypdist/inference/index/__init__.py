"""An export's index, which finds a row's best classes without scoring them all.

    rows ─encode→ points ─search→ a shortlist ─score exactly→ best classes

Those steps are `encoding`, `search` and `scoring`, and `ranking` joins them. They work in NumPy, on the types
of `host`. `building` makes an index, and tunes and measures it on `queries`. `files` stores it.

A row is one input, such as a text. A class's logit for it is scale · link(X · W) + offset. X is the row's
point, the link is a scalar function that the head chooses, and W, scale and offset belong to the class.
`tangent` approximates that by an inner product, which faiss can search.

The shortlist's logits are exact. Two things are not: the search may miss a good class, and the softmax's sum
over the classes outside the shortlist is estimated from a sample.
"""
