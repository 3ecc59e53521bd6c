"""Answers lines of text from `hypdist export --to onnx`, with NumPy and onnxruntime alone.

    python serve_onnx.py FOLDER < texts.txt

A pretrained encoder's export also needs the tokenizers package.
"""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3005-\u3007"
    "\u3040-\u312f\u31f0-\u31ff\u3400-\u9fff\ua000-\ua4cf\ua980-\ua9df\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)


def kind(character: str, marks: bool, symbols: bool) -> str:
    """One letter: mark, word's letter, unspaced syllable, dash, symbol, or a space for anything else."""
    category = unicodedata.category(character)[0]
    if category == "M" and (symbols or (marks and character < "\U00010000")):
        return "m"
    if character.isalnum() or character == "_":
        return "u" if symbols and UNSPACED.match(character) else "w"
    if symbols and character in "-\u2010\u2011\u2013":
        return "d"
    return "s" if symbols and (category == "S" or character in "#%&*@") else " "


def terms(text: str, features: dict[str, Any]) -> set[str]:
    """A bag's. `features` is the content of features.json."""
    text = unicodedata.normalize("NFC", text).lower()
    kinds = "".join(kind(one, features["marks"], features["symbols"]) for one in text)
    kinds = re.sub(r"(?<=[wum])d(?![wum])|(?<![wum])d(?=[wum])", "s", kinds)  # A sign, as in A- and -5.
    spans = [*re.finditer(r"[us]m*|[wm]+", kinds)]
    words = [text[span.start() : span.end()] for span in spans]
    found = {f"^{word}" for word in words[: features["opening_words"]]}
    for first, span in enumerate(spans):
        syllables = re.match(r"(um*){0,3}", kinds[span.start() :])[0].count("u")  # type: ignore[index]
        found |= {" ".join(words[first : first + n + 1]) for n in range(max(features["ngrams"], syllables))}
        marked = f"<{words[first]}>" if span[0][0] in "wm" else ""
        for n in range(2, features["char_ngrams"] + 1):
            found |= {f"#{marked[at : at + n]}" for at in range(len(marked) - n + 1)}
    return found


def padded(rows: list[list[Any]], dtype: str, fill: int = 0) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([row + [fill] * (width - len(row)) for row in rows], dtype)


class Server:
    def __init__(self, folder: Path) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.features, labels = (
            json.loads((folder / f"{name}.json").read_bytes()) for name in ("features", "labels")
        )
        self.labels = range(labels["count"]) if isinstance(labels, dict) else labels
        self.ids = {term: index for index, term in enumerate(self.features.get("terms", ()))}
        self.own: dict[str, list[int]] = {}
        if any(one.name == "excluded" for one in self.session.get_inputs()):
            for index, text in enumerate(json.loads((folder / "texts.json").read_bytes())):
                self.own.setdefault(plain(text), []).extend([index] if text else [])
        if "definition" in self.features:
            import tokenizers

            cut = {
                "max_length": self.features["limit"],
                "direction": self.features.get("truncation_side", "right").title(),
                "strategy": "LongestFirst",
                "stride": 0,
            }
            definition = json.loads(self.features["definition"]) | {"truncation": cut, "padding": None}
            made: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            self.tokenizer = made.compile() if hasattr(made, "compile") else made  # From version 1.

    def inputs(self, texts: list[str]) -> dict[str, np.ndarray]:
        if "definition" in self.features:
            cased = [text.lower() if self.features["lower"] else text for text in texts]
            prompted = [self.features.get("prompt", "") + text for text in cased]
            ids = [list(one.ids) for one in self.tokenizer.encode_batch(prompted)]
            inputs = {"mask": padded([[1] * len(row) for row in ids], "int32")}
        else:
            ids = [
                [self.ids[term] for term in terms(text, self.features) if term in self.ids] for text in texts
            ]
            inputs = {"values": padded([[self.features["idf"][i] for i in row] for row in ids], "float32")}
        if self.own:
            inputs["excluded"] = padded([self.own.get(plain(text), []) for text in texts], "int32", -1)
        return inputs | {"ids": padded(ids, "int32")}

    def predict(self, texts: list[str]) -> list[dict[str, list[Any]]]:
        scores, classes = (one.tolist() for one in self.session.run(None, self.inputs(texts)))
        return [
            {"labels": [self.labels[i] for i in ids], "scores": row}
            for row, ids in zip(scores, classes, strict=True)
        ]


def plain(text: str) -> str:
    """Two texts are the same class's if they agree in this form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(server.predict([line.strip()])[0]), flush=True)
