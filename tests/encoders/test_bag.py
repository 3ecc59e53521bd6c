"""How the default encoder's work is spread over a mesh."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType

from hypdist.config.jobs import job_of
from hypdist.encoders.bag.batches import Packed
from hypdist.encoders.bag.network import BagEncoder
from hypdist.sharding.processes import to_devices
from tests.cases import on_mesh
from tests.small_run import config
from tools.jobs import write_made_up_texts


def test_a_replicated_table_takes_work_in_proportion_to_the_entries():
    def operations(entries):
        batch = Packed(np.zeros(entries, np.int32), np.ones(entries, np.float32), np.full(8, 4, np.int32))
        summed = jax.jit(lambda bag, batch: bag(batch))
        return (
            summed.lower(bag, to_devices(jax.sharding.get_mesh(), batch)).compile().cost_analysis()["flops"]
        )

    with on_mesh((1, 2), kind=AxisType.Auto):
        bag = BagEncoder(50, 4, dropout=0.0, sharded=False, radius=None, dense=False, rngs=nnx.Rngs(0))
        assert operations(2**14) < 5 * operations(2**12)


def test_the_shards_of_a_table_get_like_shares_of_the_same_features(tmp_path):
    texts = write_made_up_texts(tmp_path / "texts.tsv", words=2000, rows=500, classes=100)
    replicated, sharded = (
        job_of(config(tmp_path, train=texts, ngrams=2, char_ngrams=4, negatives=negatives))
        for negatives in (None, 8)
    )
    ids, size = sharded.training_data().features.ids, len(sharded.record.featurizer.terms)
    shares = np.bincount(4 * ids // size) / len(ids)
    np.testing.assert_allclose(shares, 0.25, atol=0.05)

    def entries(job):
        features, terms = job.training_data().features, np.array(job.record.featurizer.terms)
        return terms[features.ids].tolist(), features.weights.values.tolist()

    assert entries(sharded) == entries(replicated)
