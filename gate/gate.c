/* The gate is a pod's first init container. It exits 0 only once the node agent says that the pod is enforced.
 *
 * It listens on a socket in its working folder, an emptyDir that no other container may mount. The node agent
 * connects, learns this process from the kernel, and attaches to its network namespace. So the answer is about the
 * sandbox that the gate is in now, and nothing that an earlier sandbox left behind can stand in for it.
 *
 * It sends a version, the pod's namespace and the pod's name, each followed by a NUL. The agent answers "ok", or why
 * the pod must wait. It is one static program, so that no variable which a pod sets can change what it runs.
 */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define PROTOCOL "1"
#define SOCKET "gate.sock"
#define MAX_ANSWER 4096
#define ANSWER_SECONDS 180
#define FIRST_SILENCE_SECONDS 5
#define SILENCE_SECONDS 30 /* The agent calls a waiting gate again within ten seconds. */
#define LIMIT_SECONDS (24 * 3600) /* A pod may be waiting for a person, and a failure would use up a Job's retries. */
#define SILENT                                                                                           \
	"no node agent has called. It is down or not yet on this node, or the pod's runtime hides this " \
	"socket from the node, as gVisor and Kata do; for those, leave out runtimeClassName"

static char answer[MAX_ANSWER + 1], last_said[MAX_ANSWER + 1];

static void stop(int number)
{
	unlink(SOCKET);
	_exit(128 + number);
}

static void say_why_waiting(const char *cause)
{
	if (strcmp(cause, last_said))
		fprintf(stderr, "waiting: %s\n", strcpy(last_said, cause));
}

static time_t now(void)
{
	struct timespec clock = {};

	clock_gettime(CLOCK_MONOTONIC, &clock);
	return clock.tv_sec;
}

static int open_socket(void)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = SOCKET};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	unlink(SOCKET);
	umask(0); /* The node agent is root, but without the capability to pass over a file's mode. */
	return fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, 1) ? -1 : fd;
}

/* Takes one call from the node agent, and fills `answer`. */
static bool ask_agent(int listener, const char *namespace, const char *pod)
{
	struct timeval wait = {.tv_sec = ANSWER_SECONDS};
	int fd = accept(listener, NULL, NULL);
	ssize_t length = -1;

	if (fd < 0)
		return false;
	if (!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof(wait)) &&
	    dprintf(fd, PROTOCOL "%c%.253s%c%.253s%c", 0, namespace, 0, pod, 0) > 0 && !shutdown(fd, SHUT_WR))
		length = recv(fd, answer, MAX_ANSWER, MSG_WAITALL);
	close(fd);
	answer[length > 0 ? length : 0] = 0;
	return length > 0;
}

int main(void)
{
	const char *namespace = getenv("POD_NAMESPACE"), *pod = getenv("POD_NAME");
	struct pollfd listener = {.events = POLLIN};

	if (!namespace || !pod) {
		fputs("POD_NAMESPACE or POD_NAME is unset; add this container with `ebpf-egress kubernetes patch`\n", stderr);
		return 2;
	}
	signal(SIGTERM, stop); /* The first process of a container has no default action for it. */
	signal(SIGPIPE, SIG_IGN);
	if ((listener.fd = open_socket()) < 0) {
		fprintf(stderr, "cannot listen on " SOCKET ": %s\n", strerror(errno));
		return 2;
	}
	for (time_t end = now() + LIMIT_SECONDS; now() < end;) {
		if (poll(&listener, 1, (*last_said ? SILENCE_SECONDS : FIRST_SILENCE_SECONDS) * 1000) <= 0) {
			say_why_waiting(SILENT);
		} else if (ask_agent(listener.fd, namespace, pod)) {
			if (!strcmp(answer, "ok")) {
				unlink(SOCKET);
				puts("this pod is enforced");
				return 0;
			}
			say_why_waiting(answer);
		}
	}
	unlink(SOCKET);
	fprintf(stderr, "the pod was not enforced within a day: %s\n", last_said);
	return 1;
}
