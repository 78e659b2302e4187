import base64
import marshal
import sys

import pytest

from keras_ensemblekit.saving.bytecode import BytecodeVersionError, check_bytecode_version
from tests.saving.archives import SERIALIZED_LAMBDAS


@pytest.mark.parametrize("version", SERIALIZED_LAMBDAS)
def test_only_the_running_version_is_accepted(version):
    if version == f"3.{sys.version_info.minor}":
        check_bytecode_version(SERIALIZED_LAMBDAS[version])
    else:
        with pytest.raises(BytecodeVersionError, match=f"saved by Python [^,]*{version}"):
            check_bytecode_version(SERIALIZED_LAMBDAS[version])


def test_instructions_before_the_function_body_are_skipped():
    factor = 2
    for function in (lambda x: x * factor, lambda x: lambda: x, lambda x: (yield x * factor)):
        check_bytecode_version(base64.encodebytes(marshal.dumps(function.__code__)).decode())
