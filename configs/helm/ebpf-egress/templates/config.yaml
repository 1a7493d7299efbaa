apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  node.yaml: {{ include "ebpf-egress.settings" . | quote }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: contracts
data:
{{- range $name, $contract := .Values.contracts }}
  {{ toJson $name }}: {{ ternary $contract (mustToPrettyJson $contract) (kindIs "string" $contract) | toJson }}
{{- else }} {}
{{- end }}
