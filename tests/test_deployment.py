"""What can be checked of the cluster files without a cloud."""

import json
import re
from pathlib import Path

import boto3
import cfnlint
import yaml
from moto import mock_aws

ROOT = Path(__file__).parents[1]
TEMPLATE = (ROOT / "cluster/aws.yaml").read_text()


def test_every_file_names_the_pinned_ray():
    [pinned] = re.findall(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    for name in ("ray_cluster.yaml", "cluster/Dockerfile", "cluster/raycluster.yaml"):
        assert set(re.findall(r"(?:rayproject/ray:|rayVersion: )([\d.]+)", (ROOT / name).read_text())) == {pinned}


def test_the_cloudformation_template_is_valid():
    assert cfnlint.lint(TEMPLATE) == []


def test_ray_launches_into_our_roles_and_opens_nothing_to_the_world(monkeypatch, tmp_path):
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    config = prepare_config(yaml.safe_load((ROOT / "ray_cluster.yaml").read_text()))
    validate_config(config)
    assert not re.search(r"0\.0\.0\.0|nightly|latest", json.dumps(config))
    with mock_aws():
        session = boto3.Session(region_name=config["provider"]["region"])
        ec2 = session.client("ec2")
        given = {"Bucket": "b", "Vpc": ec2.describe_vpcs()["Vpcs"][0]["VpcId"], "SshCidr": "203.0.113.7/32"}
        parameters = [{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()]
        session.client("cloudformation").create_stack(StackName="s", TemplateBody=TEMPLATE, Parameters=parameters)
        for node in (kind["node_config"] for kind in bootstrap_aws(config)["available_node_types"].values()):
            [group] = ec2.describe_security_groups(GroupIds=node["SecurityGroupIds"])["SecurityGroups"]
            assert [span["CidrIp"] for rule in group["IpPermissions"] for span in rule["IpRanges"]] == [
                given["SshCidr"]
            ]
            assert f"InstanceProfileName: {node['IamInstanceProfile']['Name']}," in TEMPLATE
