"""FastDeploy's ops that are written in Python, since their lists, arrays and addresses fit no declaration."""
