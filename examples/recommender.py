"""A next-item recommender, with one tied table of items, negatives by popularity, and seen items excluded.

    python examples/recommender.py LOG --out runs/movies [--head cosine] [--mesh 2x4 --simulate 8]

LOG is tab-separated, with a header. Its first two columns are the user and the item, and its last is the
time, as a number. Users with fewer than three items are dropped, and each other user's last item is held out.
Repeat the command to resume, on any mesh. docs/sampling.md has results.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hypdist
from hypdist.heads import CosineHead, Head, HypRegressionPoincareBusemann
from hypdist.manifolds import Poincare

DIM, WINDOW, BATCH, NEGATIVES = 64, 20, 256, 256


class Recommender(nnx.Module):
    def __init__(self, head: str, items: int, rngs: nnx.Rngs) -> None:
        self.items: Head = (
            CosineHead(DIM, items, rngs=rngs, scale=1.0)
            if head == "cosine"
            else HypRegressionPoincareBusemann(Poincare(), DIM, items, rngs=rngs)
        )
        # A learned weight for each place in the window. It starts at 1 / √age, where the newest has age 1.
        self.recency = nnx.Param(jnp.ones((WINDOW, DIM)) / jnp.arange(WINDOW, 0, -1)[:, None] ** 0.5)
        self.mix = nnx.Sequential(nnx.LayerNorm(DIM, rngs=rngs), nnx.Linear(DIM, DIM, rngs=rngs))

    def __call__(self, recent: jax.Array) -> jax.Array:
        """The head's input for each row of items, which has the newest last and is padded with −1."""
        rows = self.items.lookup("kernel", recent)  # The table that scores the items also embeds them.
        # `mix` gives vectors about √DIM long, so this scale puts them about 1 from the origin.
        return hypdist.lift(self.items, self.mix((rows * self.recency[...]).sum(axis=1)), scale=DIM**-0.5)


@nnx.jit(donate_argnums=(0, 1))
def step(
    model: Recommender, optimizer: nnx.Optimizer, windows: jax.Array, frequencies: hypdist.Frequencies
) -> jax.Array:
    recent, labels = windows[:, :-1], windows[:, -1]
    key = jax.random.fold_in(jax.random.key(0), optimizer.step[...])
    sample = hypdist.sample_classes(key, labels, model.items.num_classes, NEGATIVES, frequencies=frequencies)

    def mean_loss(model: Recommender) -> jax.Array:
        return hypdist.cross_entropy(
            model.items, model(recent), labels, sample=sample, exclude=recent, logit_scale=8.0
        ).mean()

    with hypdist.touched_rows(model, optimizer, {model.items: (sample.ids, recent)}):
        loss, grads = nnx.value_and_grad(mean_loss)(model)
        optimizer.update(model, grads)
    return loss


def read_histories(log: Path) -> np.ndarray:
    """Each user's item ids in order of time, (users, longest + WINDOW), padded at the start with −1."""
    users, items, times = np.loadtxt(
        log, str, delimiter="\t", skiprows=1, usecols=(0, 1, -1), comments=None
    ).T
    users, items = (np.unique(names, return_inverse=True)[1] for names in (users, items))
    lengths = np.bincount(users)
    histories = np.full((len(lengths), lengths.max() + WINDOW), -1, np.int32)
    is_item = np.arange(histories.shape[1])[::-1] < lengths[:, None]
    histories[is_item] = items[np.lexsort((times.astype(float), users))]
    return histories[lengths > 2]


def report(name: str, ranks: jax.Array) -> dict[str, float]:
    places = np.asarray(ranks) + 1
    top = places <= 10
    metrics = {
        "recall@10": top.mean(),
        "ndcg@10": (top / np.log2(places + 1)).mean(),
        "mrr": (1 / places).mean(),
    }
    print(f"{name}: " + ", ".join(f"{metric} {value:.4f}" for metric, value in metrics.items()))
    return metrics


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("log", type=Path)
parser.add_argument("--out", type=Path, required=True, help="a folder for this run's checkpoints")
parser.add_argument("--head", choices=("hyperbolic", "cosine"), default="hyperbolic")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--mesh", default="1x1", help="DATAxMODEL")
parser.add_argument("--simulate", type=int, help="a number of simulated CPU devices")
parser.add_argument("--tune", action="store_true", help="drop each last item, and hold out the one before")
args = parser.parse_args()
if args.simulate:
    hypdist.testing.simulate_devices(args.simulate)

histories = read_histories(args.log)
num_items = int(histories.max()) + 1
if args.tune:  # Its checkpoints go apart, as an ordinary run has trained on the items that it holds out.
    histories, args.out = histories[:, :-1], args.out / "tuning"
seen, held_out = histories[:, :-1], histories[:, -1]
counts = np.bincount(seen[seen >= 0], minlength=num_items)
windows = np.lib.stride_tricks.sliding_window_view(seen, WINDOW + 1, axis=1)  # Recent items, then the next.
windows = windows[windows[:, :, -2] >= 0]  # Keep those with at least one item before the label.


def build() -> tuple[Recommender, nnx.Optimizer]:
    model = Recommender(args.head, num_items, nnx.Rngs(0))
    return model, nnx.Optimizer(model, hypdist.riemannian_adam(0.005), wrt=nnx.Param)


with jax.set_mesh(hypdist.make_mesh(*map(int, args.mesh.split("x")))):
    done = max((int(path.name) for path in args.out.glob("*") if path.name.isdecimal()), default=0)
    model, optimizer = hypdist.restore(args.out / str(done), nnx.eval_shape(build)) if done else build()
    frequencies = jax.device_put(hypdist.Frequencies(counts, NEGATIVES), jax.P())
    for epoch in range(done + 1, args.epochs + 1):
        shuffled = np.random.default_rng(epoch).permutation(windows)
        batches = np.resize(shuffled, (-(-len(windows) // BATCH), BATCH, WINDOW + 1))  # The last wraps round.
        losses = [float(step(model, optimizer, batch, frequencies)) for batch in batches]
        hypdist.save(args.out / str(epoch), (model, optimizer))
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    # Each held-out item is ranked among all that its user has not seen. The baseline's head is a
    # one-column matrix of the counts, and its input is 1, so each item's logit is its count.
    ranks = hypdist.label_ranks(model.items, model(jnp.asarray(seen[:, -WINDOW:])), held_out, exclude=seen)
    by_count = hypdist.label_ranks(counts[:, None] * 1.0, np.ones((len(seen), 1)), held_out, exclude=seen)
    ours, baseline = report(args.head, ranks), report("popularity", by_count)
