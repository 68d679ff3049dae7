"""The QSA indexer of transformers. It gives the selection alone."""

from seamcheck import adapters

indexer = adapters.load("transformers:qsa")
