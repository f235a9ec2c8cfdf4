"""cleanlab's ranking of the labels in an .npz file, for each of its kinds of features.

It gets out-of-fold probabilities from a logistic regression at several penalties, and from nearest
neighbours. Each ranking is printed, so that the caller can take the best.
"""

import json
import sys

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

stored = dict(np.load(sys.argv[1]))
labels, rankings = stored.pop("labels"), {}
models = {f"logistic at C={c}": LogisticRegression(C=c, max_iter=300) for c in (1e-3, 1e-2, 1e-1)}
models["10 neighbours"] = KNeighborsClassifier(10, weights="distance", metric="cosine")
for kind, features in stored.items():
    for name, model in models.items():
        chances = cross_val_predict(model, scale(features), labels, cv=5, method="predict_proba")
        flagged = find_label_issues(labels, chances, return_indices_ranked_by="self_confidence")
        rankings[f"{kind}, {name}, its flags"] = flagged.tolist()
        quality = get_label_quality_scores(labels, chances)
        rankings[f"{kind}, {name}, its scores"] = quality.argsort().tolist()
print(json.dumps(rankings))
