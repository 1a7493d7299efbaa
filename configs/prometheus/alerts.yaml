# Example rules for nodes scraped as the job "ebpf-egress". Load them with `rule_files`.
groups:
  - name: ebpf-egress
    rules:
      - alert: EgressDaemonDown
        expr: up{job="ebpf-egress"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: the kernel still enforces, but DNS and brokered requests fail"

      - alert: EgressLogUnwritable
        expr: ebpf_egress_log_writable == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: new grants and brokered requests are refused; free the disk"

      - alert: EgressLogShrank
        expr: ebpf_egress_log_head_seq < max_over_time(ebpf_egress_log_head_seq[1d])
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: the audit log lost records; run `ebpf-egress log verify --head`"

      - alert: EgressRunDoesNotReconcile
        expr: increase(ebpf_egress_alerts_total{kind="reconcile"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: a run reached what it did not declare, or what its log lacks"

      - alert: EgressSandboxNotEnforced
        expr: increase(ebpf_egress_alerts_total{kind="sandbox-not-enforced"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: a sandbox came back unenforced; see `ebpf-egress log --event alert`"

      - alert: EgressPodNotEnforced
        expr: increase(ebpf_egress_alerts_total{kind="pod-not-enforced"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: a pod with a contract runs unenforced; see its EgressNotEnforced Event"

      - alert: EgressNodeCannotEnforce
        expr: ebpf_egress_health_check{check="kubernetes"} == 2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: pods with a contract cannot start; `ebpf-egress kubernetes ready` says why"

      # This needs kube-state-metrics. It covers a node whose agent never started, and so was never scraped.
      - alert: EgressNodeAgentNotReady
        expr: kube_daemonset_status_number_unavailable{namespace="ebpf-egress", daemonset="node-agent"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes cannot enforce; see `kubectl -n {{ $labels.namespace }} get pods -o wide`"

      - alert: EgressBadContract
        expr: increase(ebpf_egress_alerts_total{kind="bad-contract"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: a contract in the ConfigMap is invalid; see `ebpf-egress log --event alert`"

      - alert: EgressBudgetExhausted
        expr: increase(ebpf_egress_runs_ended_total{state="budget_exhausted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: a run spent its budget; see `ebpf-egress status --all`"

      - alert: EgressAgentDrifts
        expr: increase(ebpf_egress_alerts_total{kind=~"denial-rate|new-denied-destinations|denial-cluster|denied-class"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.kind }}; see `ebpf-egress log --event alert`"

      - alert: EgressEventsLost
        expr: increase(ebpf_egress_events_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: some decisions were counted but not logged"

      - alert: EgressNotificationsStuck
        expr: min_over_time(ebpf_egress_outbox_pending[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: a notify target is failing; `ebpf-egress status` says why"

      - alert: EgressExportLags
        expr: ebpf_egress_export_lag_records > 10000 or (ebpf_egress_export_lag_records > 0 and on (instance) ebpf_egress_health_check{check="export"} > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: a collector is behind the audit log; `ebpf-egress status` says why"

      - alert: EgressLogOverSize
        expr: increase(ebpf_egress_alerts_total{kind="log-size"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: log_max_size removed records that were inside retention"

      - alert: EgressStillObserving
        expr: increase(ebpf_egress_runs_started_total{mode="observe"}[1d]) > 0
        for: 7d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }}: runs have been under --observe for a week"

      - alert: EgressNodeUnhealthy
        expr: ebpf_egress_health_check{check!="kubernetes"} == 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: the check {{ $labels.check }} fails; `ebpf-egress status` gives the cause and remedy"

      - alert: EgressNodeNeedsAttention
        expr: ebpf_egress_health_check == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the check {{ $labels.check }} warns; `ebpf-egress status` gives the cause and remedy"
