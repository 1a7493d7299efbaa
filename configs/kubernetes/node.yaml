state_dir: /var/lib/ebpf-egress
credentials_dir: /etc/ebpf-egress/credentials
audit_stdout: true
