"""Two hospitals with different patients fit one model. The biopsies are Wolberg, Street and Mangasarian's."""

from sklearn.datasets import load_breast_cancer

from mpc_service import Client

biopsies = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
biopsies["malignant"] = 1 - biopsies.pop("target")
north, south, new = biopsies[:300], biopsies[300:500], biopsies[500:]

with Client.local({"north": north, "south": south}) as client:
    model = client.train("malignant", features=["mean radius", "mean texture", "mean smoothness"])

print(model.summary())
print(f"Accuracy on new patients: {(accuracy := model.score(new, new.malignant)):.1%}")
