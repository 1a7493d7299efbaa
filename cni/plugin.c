/* The chained CNI plugin. It runs on the node, outside our image, so it is one static program.
 *
 * It decides one thing by itself: a pod with none of our annotations is passed on untouched, whether or not
 * the node agent is up. Any other request goes to the agent's socket as a version, the CNI variables and the
 * network configuration, separated by NULs. The agent answers "ok", or a CNI error object.
 * For an ADD it calls from inside the pod's network namespace, where the agent then finds the pod's links.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define PROTOCOL "1"
#define MAX_CONFIG (2 << 20) /* Kubernetes allows a pod 256 KiB of annotations, which escapes can sextuple */
#define MAX_REPLY (64 << 10)
#define WAIT_SECONDS 60
#define OUR_KEYS "\"ebpf-egress/"
#define SPACE " \t\r\n"

enum cni_error { BAD_ENVIRONMENT = 4, BAD_CONFIG = 7, TRY_AGAIN_LATER = 11 };

static char config[MAX_CONFIG + 1], reply[MAX_REPLY + 1];

static int fail(enum cni_error code, const char *message, const char *details)
{
	printf("{\"code\": %d, \"msg\": \"%s\", \"details\": \"%s\"}\n", code, message, details);
	return 1;
}

/* The end of the JSON value that starts at `at`. Never passes the final NUL. */
static const char *value_end(const char *at)
{
	bool quoted = false;

	for (int depth = 0; *at; at++) {
		if (quoted && *at == '\\' && at[1])
			at++;
		else if (*at == '"')
			quoted = !quoted;
		else if (!quoted && strchr("{[", *at))
			depth++;
		else if (!quoted && depth && strchr("}]", *at))
			depth--;
		else if (!quoted && !depth && strchr("}],:" SPACE, *at))
			break;
	}
	return at;
}

/* The value of the first member of `object` whose key, with its quotes, begins with `key` in any case. */
static const char *member(const char *object, const char *key)
{
	if (!object || *object != '{')
		return NULL;
	for (const char *at = object + 1;;) {
		const char *name = at + strspn(at, "," SPACE);

		if (*name != '"')
			return NULL;
		at = value_end(name);
		at += strspn(at, ":" SPACE);
		if (!strncasecmp(name, key, strlen(key)))
			return at;
		at = value_end(at);
	}
}

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value ? value : "";
}

/* If the runtime does not pass annotations, only the agent can tell whether a pod has a contract. */
static bool concerns_agent(const char *root)
{
	const char *annotations = member(member(root, "\"runtimeConfig\""), "\"io.kubernetes.cri.pod-annotations\"");

	if (annotations)
		return member(annotations, OUR_KEYS);
	return strstr(variable("CNI_ARGS"), "K8S_POD_UID=");
}

static bool send_field(int fd, const char *text)
{
	for (size_t left = strlen(text) + 1; left;) {
		ssize_t sent = send(fd, text, left, MSG_NOSIGNAL);

		if (sent < 0)
			return false;
		text += sent;
		left -= sent;
	}
	return true;
}

/* Fills `reply`, or sets errno. */
static bool ask_agent(const char *root)
{
	const char *fields[] = {PROTOCOL, variable("CNI_COMMAND"), variable("CNI_CONTAINERID"), variable("CNI_ARGS"), root};
	const char *path = member(root, "\"socket\"");
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct timeval wait = {.tv_sec = WAIT_SECONDS};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	errno = EDESTADDRREQ;
	if (!path || sscanf(path, "\"%107[^\"]", address.sun_path) != 1)
		return false;
	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof(wait)) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof(wait)) ||
	    connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return false;
	for (size_t i = 0; i < sizeof(fields) / sizeof(*fields); i++)
		if (!send_field(fd, fields[i]))
			return false;
	shutdown(fd, SHUT_WR);
	errno = ECONNRESET;
	return recv(fd, reply, MAX_REPLY, MSG_WAITALL) > 0;
}

int main(void)
{
	const char *command = variable("CNI_COMMAND"), *root, *result;

	if (!strcmp(command, "VERSION"))
		return puts("{\"cniVersion\": \"1.1.0\", "
			    "\"supportedVersions\": [\"0.3.0\", \"0.3.1\", \"0.4.0\", \"1.0.0\", \"1.1.0\"]}") < 0;
	if (!*command)
		return fail(BAD_ENVIRONMENT, "this is a CNI plugin, for a container runtime to call", "no CNI_COMMAND");
	if (fread(config, 1, MAX_CONFIG, stdin) == MAX_CONFIG)
		return fail(BAD_CONFIG, "the network configuration is too large", "the limit is 2 MiB");
	root = config + strspn(config, SPACE);

	/* A pod can always be torn down: its run also completes when its interface goes. */
	if (!strcmp(command, "DEL") && concerns_agent(root))
		ask_agent(root);
	if (strcmp(command, "ADD"))
		return 0;

	result = member(root, "\"prevResult\"");
	if (!result || *result != '{')
		return fail(BAD_CONFIG, "ebpf-egress must follow the plugin that makes the interface", "no prevResult");
	if (concerns_agent(root)) {
		if (setns(open(variable("CNI_NETNS"), O_RDONLY), CLONE_NEWNET))
			return fail(BAD_ENVIRONMENT, "cannot enter the network namespace in CNI_NETNS", strerror(errno));
		if (!ask_agent(root))
			return fail(TRY_AGAIN_LATER, "the ebpf-egress node agent is down or stalled; this pod must wait", strerror(errno));
		if (strcmp(reply, "ok")) {
			puts(reply);
			return 1;
		}
	}
	return printf("%.*s\n", (int)(value_end(result) - result), result) < 0;
}
