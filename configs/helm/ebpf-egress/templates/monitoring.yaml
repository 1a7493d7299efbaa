{{- if .Values.prometheusOperator.enabled }}
{{- $_ := required "prometheusOperator.enabled needs settings.metrics, such as \":9464\"" .Values.settings.metrics }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: node-agent
  labels: {{ toJson .Values.prometheusOperator.labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-egress}
  podMetricsEndpoints: [{port: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: node-agent
  labels: {{ toJson .Values.prometheusOperator.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "namespace=\"ebpf-egress\"" (printf "namespace=%q" .Release.Namespace) | nindent 2 }}
{{- end }}
