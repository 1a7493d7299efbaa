/* TCP and TLS load, and its server. A client prints figures, or exits 1 at the first thing that fails.
 *
 *   traffic serve ADDRESS PORT [PEM]
 *   traffic upload|download|tls-upload NAME PORT     Gbit/s on one connection
 *   traffic connections NAME PORT                    connections a second, eight at a time
 *   traffic connect-cost NAME PORT                   microseconds in connect(), one at a time
 *
 * A client makes its load once for each line of its input, which says for how many seconds.
 * A connection's first byte says what it is for. An upload is answered with the count of bytes received.
 */
#define _GNU_SOURCE
#include <err.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 8, CHUNK = 256 * 1024, PATIENCE = 20 };
enum { PING = 'p', UPLOAD = 'u', DOWNLOAD = 'd', LAST = 1 };

struct stream {
	int fd;
	SSL *tls;
};

static struct addrinfo *peer;
static SSL_CTX *context;
static double deadline;
static int listener;
static __thread char buffer[CHUNK];

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static long get(struct stream s, void *to, size_t size)
{
	return s.tls ? SSL_read(s.tls, to, size) : read(s.fd, to, size);
}

static int put(struct stream s, const void *from, size_t size)
{
	return (s.tls ? SSL_write(s.tls, from, size) : write(s.fd, from, size)) == (long)size;
}

static void hang_up(struct stream s)
{
	SSL_free(s.tls);
	close(s.fd);
}

static struct stream secure(int fd)
{
	struct stream s = { fd, context ? SSL_new(context) : NULL };
	if (s.tls)
		SSL_set_fd(s.tls, fd);
	return s;
}

/* Send zeros until the deadline, then one LAST byte. */
static uint64_t pour(struct stream s, double until)
{
	uint64_t total = 1;
	memset(buffer, 0, CHUNK);
	/* Or the last byte could wait for a delayed acknowledgement, which takes longer than a round. */
	setsockopt(s.fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	for (; now() < until; total += CHUNK)
		if (!put(s, buffer, CHUNK))
			return 0;
	return put(s, &(char){ LAST }, 1) ? total : 0;
}

static uint64_t drain(struct stream s)
{
	uint64_t total = 0;
	for (long size; (size = get(s, buffer, CHUNK)) > 0;) {
		total += size;
		if (buffer[size - 1] == LAST)
			return total;
	}
	return 0;
}

static void answer(struct stream s)
{
	char kind;
	double until;
	if ((s.tls && SSL_accept(s.tls) != 1) || get(s, &kind, 1) != 1)
		return;
	if (kind == PING)
		put(s, &kind, 1);
	else if (kind == UPLOAD)
		put(s, &(uint64_t){ drain(s) }, sizeof(uint64_t));
	else if (get(s, &until, sizeof(until)) == sizeof(until))
		pour(s, until);
}

static void *serve(void *unused)
{
	for (int fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
		struct stream s = secure(fd);
		answer(s);
		hang_up(s);
	}
	err(1, "accept");
}

static struct stream dial(double *spent)
{
	int fd = socket(peer->ai_family, SOCK_STREAM, 0);
	double started = spent ? now() : 0;
	if (connect(fd, peer->ai_addr, peer->ai_addrlen))
		err(1, "connect");
	if (spent)
		*spent += now() - started;
	return secure(fd);
}

static void *ping(void *spent)
{
	uintptr_t count = 0;
	for (; now() < deadline; count++) {
		struct stream s = dial(spent);
		char byte = PING;
		if (!put(s, &byte, 1) || get(s, &byte, 1) != 1 || get(s, &byte, 1) != 0)
			errx(1, "a connection was not answered");
		hang_up(s);
	}
	return (void *)count;
}

static uint64_t in_threads(void *(*work)(void *))
{
	pthread_t threads[THREADS];
	uint64_t total = 0;
	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, work, NULL);
	for (int i = 0; i < THREADS; i++) {
		void *count;
		pthread_join(threads[i], &count);
		total += (uintptr_t)count;
	}
	return total;
}

static struct stream shake_hands(const char *name)
{
	struct stream s = dial(NULL);
	if (s.tls && (!SSL_set_tlsext_host_name(s.tls, name) || SSL_connect(s.tls) != 1))
		errx(1, "the handshake failed");
	return s;
}

static uint64_t upload(struct stream s)
{
	uint64_t received, sent = put(s, &(char){ UPLOAD }, 1) ? pour(s, deadline) : 0;
	if (!sent || get(s, &received, sizeof(received)) != sizeof(received) || received != sent)
		errx(1, "the server did not receive all that was sent");
	return sent;
}

static uint64_t download(struct stream s)
{
	uint64_t received = put(s, &(char){ DOWNLOAD }, 1) && put(s, &deadline, sizeof(deadline)) ? drain(s) : 0;
	if (!received)
		errx(1, "the download was cut short");
	return received;
}

static void listen_and_serve(const char *pem)
{
	if (pem) {
		context = SSL_CTX_new(TLS_server_method());
		if (SSL_CTX_use_certificate_chain_file(context, pem) != 1 ||
		    SSL_CTX_use_PrivateKey_file(context, pem, SSL_FILETYPE_PEM) != 1)
			errx(1, "cannot read %s", pem);
	}
	listener = socket(peer->ai_family, SOCK_STREAM, 0);
	if (bind(listener, peer->ai_addr, peer->ai_addrlen) || listen(listener, 4096))
		err(1, "listen");
	in_threads(serve);
}

static int measure(const char *mode, const char *name, double seconds)
{
	alarm(seconds + PATIENCE);
	/* A bulk load's connection is made before the clock starts. */
	struct stream bulk = strstr(mode, "load") ? shake_hands(name) : (struct stream){ 0 };
	double started = now(), spent = 0;
	deadline = started + seconds;
	if (!strcmp(mode, "connect-cost")) {
		uintptr_t count = (uintptr_t)ping(&spent);
		return dprintf(1, "%f\n", spent / count * 1e6) < 0;
	}
	double done = !strcmp(mode, "connections") ? in_threads(ping) :
		      !strcmp(mode, "download")	   ? download(bulk) * 8e-9 :
						     upload(bulk) * 8e-9;
	return dprintf(1, "%f\n", done / (now() - started)) < 0;
}

int main(int argc, char **argv)
{
	if (argc < 4)
		errx(2, "usage: see the top of traffic.c");
	const char *mode = argv[1], *name = argv[2];
	if (getaddrinfo(name, argv[3], &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &peer))
		errx(1, "cannot resolve %s", name);
	signal(SIGPIPE, SIG_IGN);
	if (!strcmp(mode, "serve"))
		listen_and_serve(argv[4]);
	if (!strcmp(mode, "tls-upload"))
		context = SSL_CTX_new(TLS_client_method());

	/* Each load has a process of its own, so that no lucky place in memory favours one client throughout. */
	for (double seconds; scanf("%lf", &seconds) == 1;) {
		int status;
		if (!fork())
			_exit(measure(mode, name, seconds));
		if (wait(&status) < 0 || status)
			return 1;
	}
	return 0;
}
