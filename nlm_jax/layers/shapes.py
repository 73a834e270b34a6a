"""The shapes that the layers and the models pass to each other."""

from jaxtyping import Array, Float, Int, PRNGKeyArray

Ids = Int[Array, "batch length"]  # each token's id, segment, type or position
SourceIds = Int[Array, "batch source"]  # the same, for the text that a translator reads
Indices = Int[Array, "batch out"]  # of some of the tokens of each row
Starts = Int[Array, "batch slots"]  # the index of the first token of each text of a row
Weights = Float[Array, "batch length"]  # of each token in a loss
Vectors = Float[Array, "batch length width"]
Pooled = Float[Array, "batch slots width"]  # one vector for each text of a row
Hidden = Float[Array, "*batch width"]  # vectors, where their place in a row does not matter
DropoutKey = PRNGKeyArray | None  # Without a key, nothing is dropped.
