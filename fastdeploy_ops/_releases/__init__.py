"""What each FastDeploy release calls. All of it comes from reading FastDeploy's sources.

A table maps an op to the label of its form in custom_ops. The label of an op's first form is empty.
"""

from fastdeploy_ops._releases import v2_3, v2_5, v2_6

RELEASES = {"2.3": v2_3.FORMS, "2.5": v2_5.FORMS, "2.6": v2_6.FORMS}


def entry_name(op: str, label: str) -> str:
    return f"{op}__{label}" if label else op
