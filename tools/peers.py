"""omikuji and napkinXC with their defaults, on TF-IDF of words and word pairs.

    python -m tools.peers omikuji|napkinxc train ROWS
    python -m tools.peers omikuji|napkinxc score ROWS VALID

The files hold JSON lists of [labels, text]. The model goes in the current folder, and `score` prints P@1.
"""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer


def pairs(matrix: Any) -> list[list[tuple[int, float]]]:
    matrix.sort_indices()
    ids, values, starts = matrix.indices.tolist(), matrix.data.tolist(), matrix.indptr.tolist()
    return [list(zip(ids[a:b], values[a:b], strict=True)) for a, b in itertools.pairwise(starts)]


def words() -> TfidfVectorizer:
    return TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True)


def train(peer: str, features: Any, labels: list[list[int]], classes: int, folder: Path = Path()) -> None:
    if peer == "napkinxc":
        from napkinxc.models import PLT

        PLT(str(folder / "model")).fit(features, labels)
        return
    import omikuji

    with (folder / "rows.txt").open("w") as file:
        print(*features.shape, classes, file=file)
        for ids, row in zip(labels, pairs(features), strict=True):
            print(",".join(map(str, ids)), *(f"{i}:{value:.5f}" for i, value in row), file=file)
    omikuji.Model.train_on_data(str(folder / "rows.txt")).save(str(folder / "model"))


def best(peer: str, features: Any, folder: Path = Path()) -> list[int]:
    if peer == "napkinxc":
        from napkinxc.models import PLT

        return [row[0] for row in PLT(str(folder / "model")).predict(features, top_k=1)]
    import omikuji

    model = omikuji.Model.load(str(folder / "model"))
    return [model.predict(row, top_k=1)[0][0] for row in pairs(features)]


def main(peer: str, verb: str, *files: str) -> None:
    rows, *valid = (json.loads(Path(name).read_bytes()) for name in files)
    names = sorted({label for labels, _ in rows for label in labels})
    vectorizer = words()
    features = vectorizer.fit_transform(text for _, text in rows)
    if verb == "train":
        ids = {name: index for index, name in enumerate(names)}
        train(peer, features, [[ids[label] for label in labels] for labels, _ in rows], len(names))
    else:
        guesses = best(peer, vectorizer.transform(text for _, text in valid[0]))
        hits = [names[guess] in labels for guess, (labels, _) in zip(guesses, valid[0], strict=True)]
        print(json.dumps({"p@1": sum(hits) / len(hits)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
