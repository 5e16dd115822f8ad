import pytest

from revise_vqatd.errors import UserError
from revise_vqatd.serving.config import parse_service


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_steps": 1}, "models.0.max_steps: unknown key"),
        ({"settings": {"max-steps": 1}}, "models.0.settings.max-steps: unknown key"),
    ],
)
def test_a_model_key_with_no_effect_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        parse_service({"models": [{"model": "a", **keys}]})


@pytest.mark.parametrize("host", ["https://a.example", "*.example", ".example", "a.example/images", "a,b", "a:99999"])
def test_an_allowed_host_that_cannot_match_as_written_is_refused(host):
    with pytest.raises(UserError, match="allow_hosts"):
        parse_service({"models": [{"model": "a"}], "allow_hosts": [host]})


def test_valid_hosts_and_scaling_keys_are_kept():
    hosts = ["a.example", "127.0.0.1:8080", "[::1]:80"]
    service = parse_service({"models": [{"model": "a", "min_replicas": 0, "idle_seconds": 1}], "allow_hosts": hosts})
    assert (service.allow_hosts, service.models[0].idle_seconds) == (hosts, 1)


def test_an_autoscaling_key_of_a_fixed_size_model_gets_a_warning(caplog):
    parse_service({"models": [{"model": "a", "idle_seconds": 10}]})
    assert "idle_seconds has no effect" in caplog.text
