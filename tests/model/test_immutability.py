"""Nothing that a user does with a model's attributes changes the model."""

import pickle

import pytest

import pdd_stream as ps


@pytest.fixture(scope="module")
def model():
    rows = {"load": [n % 7 for n in range(600)], "heat": [n % 7 + n % 11 / 9 for n in range(600)]}
    rows |= {"mode": list("xyz") * 200, "pump": list("ab") * 300}
    table = ps.open_table(rows, group="pump", categories="mode")
    return ps.fit(table, conditions="load", per_group=True, max_prototypes=20)


@pytest.mark.parametrize(
    "name", ["feature_names", "category_names", "conditions", "groups", "settings", "stats"]
)
def test_a_list_or_dict_is_the_callers_own(model, name):
    summary = model.summary()
    assert getattr(model, name)
    getattr(model, name).clear()
    assert model.summary() == pickle.loads(pickle.dumps(model)).summary() == summary


def test_an_attribute_cannot_be_deleted(model):
    with pytest.raises(AttributeError):
        del model.threshold
