import json

import pytest

from jax_loader._cli.main import main


@pytest.fixture
def cli(capsys):
    def cli(*arguments, status=0):
        found = main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return cli
