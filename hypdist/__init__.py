from hypdist.heads import lift
from hypdist.losses import cross_entropy, top_k
from hypdist.sharding import make_mesh
