"""Two vendors train a network that nobody sees, and a buyer learns how well it does on rows that the vendors never see.

The digits are Alpaydin and Kaynak's, and install with scikit-learn.
"""

from sklearn.datasets import load_digits

from mpc_service import Client

images, labels = load_digits(return_X_y=True)
tables = {name: {"x": images[start::3], "y": labels[start::3]} for start, name in enumerate(["ace", "best", "buyer"])}

with Client.local(tables) as client:
    secret = client.run(
        {
            "data": {"parties": ["ace", "best"], "label": {"column": "y", "type": "category"}},
            "model": {"kind": "mlp", "hidden": [32]},
            "training": {"epochs": 8, "batch_size": 96, "learning_rate": 0.3},
            "release": "none",
        }
    )
    tested = client.run({"task": "evaluate", "model": {"id": secret.model_id}, "data": {"parties": ["buyer"]}})

print(tested.metrics)
