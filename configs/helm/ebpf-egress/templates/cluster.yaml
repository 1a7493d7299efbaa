{{- /* The files are links to the kustomize files, so that the two cannot differ. */ -}}
{{- if and (not .Values.gate.enabled) (ne .Values.cni.plugin "install") }}
{{- fail "with gate.enabled off, cni.plugin must be install, or nothing would hold a pod until it is enforced" }}
{{- end }}
{{- $namespace := .Release.Namespace }}
{{- $image := printf "\"'%s'\"" (include "ebpf-egress.image" .) }}
{{- $crd := .Files.Get "files/egressrun.yaml" | fromYaml }}
{{- /* An EgressRun holds an exhausted task, so `helm uninstall` must not delete them. */}}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $crd }}
---
{{ .Files.Get "files/rbac.yaml" | replace "name: node-agent}" (printf "name: node-agent, namespace: %q}" $namespace) }}
---
{{ .Files.Get "files/admission.yaml" | replace "serviceaccount:ebpf-egress:" (printf "serviceaccount:%s:" $namespace) }}
{{- if .Values.gate.enabled }}
---
{{ .Files.Get "files/gate-rbac.yaml" | replace "namespace: ebpf-egress" (printf "namespace: %q" $namespace) }}
---
{{ .Files.Get "files/gate-admission.yaml" | replace "\"'ebpf-egress'\"" $image }}
{{- end }}
{{- with include "ebpf-egress.mutationVersion" . }}
---
{{ $.Files.Get "files/mutation.yaml" | replace "\"'ebpf-egress'\"" $image | replace "k8s.io/v1\n" (printf "k8s.io/%s\n" .) }}
{{- end }}
