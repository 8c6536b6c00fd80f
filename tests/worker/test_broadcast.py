from dataclasses import fields

import numpy as np
import pytest

from actors.protocol.runner import DRAFT_REQUEST_DTYPE, ForwardBatch
from actors.worker.broadcast import deserialize_batch, serialize_batch

FIELD_NAMES = [field.name for field in fields(ForwardBatch)]


@pytest.mark.parametrize("absent_field", FIELD_NAMES)
def test_serialize_batch_preserves_field_names_dtypes_and_shapes(absent_field):
    dtypes = [np.int32, np.float32, np.uint64, DRAFT_REQUEST_DTYPE]
    arrays = {
        name: np.arange(6 * index).astype(dtypes[index % 4]).reshape(index, 2, 3).swapaxes(1, 2)
        for index, name in enumerate(FIELD_NAMES)
    }
    actual = deserialize_batch(serialize_batch(ForwardBatch(**arrays | {absent_field: None})))
    assert getattr(actual, absent_field) is None
    del arrays[absent_field]
    for name, expected in arrays.items():
        np.testing.assert_array_equal(getattr(actual, name), expected, strict=True)
        assert getattr(actual, name).flags.writeable
