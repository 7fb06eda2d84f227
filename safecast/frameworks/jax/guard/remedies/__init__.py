"""The functions that `vocabulary.py` names as remedies, and `rewrite`, which applies them."""
