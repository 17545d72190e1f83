"""These ops of FastDeploy's are in Python, since their lists, arrays and addresses fit no declaration."""
