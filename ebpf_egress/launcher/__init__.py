"""Starts a command in an enforced cgroup, and stands between it and its caller.

    `run` (supervisor.py)    outside the cgroup, as root
      init (init.py)         process 1 of new PID and mount namespaces, born in the cgroup
        the command          as the user, with no privilege

Every `run` pays for what these modules import, so they use only the lightest of the standard library.
"""
