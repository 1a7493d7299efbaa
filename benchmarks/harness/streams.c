/* This serves and reads many streams of server-sent events over TLS. Each event holds the time that it was sent.
 *
 *   streams serve ADDRESS PORT PEM RATE     after a line of input, every stream gets RATE events a second
 *   streams read NAME PORT COUNT SECONDS    prints "open", waits for a line, reads for SECONDS, then prints
 *                                           each event's delay in microseconds, and waits for the input's end
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { MOST_STREAMS = 2048, MOST_DELAYS = 1 << 22, EVENT_BYTES = 120, PATIENCE = 300 };
#define HEAD "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"

static struct addrinfo *peer;
static SSL_CTX *context;
static SSL *_Atomic streams[MOST_STREAMS];
static char buffer[1 << 16];

static long long now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000LL + t.tv_nsec / 1000;
}

static SSL *secure(int fd)
{
	SSL *stream = SSL_new(context);
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	SSL_set_fd(stream, fd);
	return stream;
}

static void *accept_streams(void *listener)
{
	for (int fd, place = 0; (fd = accept(*(int *)listener, NULL, NULL)) >= 0;) {
		SSL *stream = secure(fd);
		if (SSL_accept(stream) != 1 || SSL_read(stream, buffer, sizeof(buffer)) <= 0 ||
		    SSL_write(stream, HEAD, strlen(HEAD)) <= 0)
			errx(1, "a stream did not open");
		while (streams[place = (place + 997) % MOST_STREAMS]) /* This spreads them over the period. */
			;
		streams[place] = stream;
	}
	err(1, "accept");
}

static void serve(const char *pem, int rate)
{
	pthread_t thread;
	int listener = socket(peer->ai_family, SOCK_STREAM, 0);
	context = SSL_CTX_new(TLS_server_method());
	if (SSL_CTX_use_certificate_chain_file(context, pem) != 1 ||
	    SSL_CTX_use_PrivateKey_file(context, pem, SSL_FILETYPE_PEM) != 1 ||
	    bind(listener, peer->ai_addr, peer->ai_addrlen) || listen(listener, 4096))
		err(1, "cannot serve");
	pthread_create(&thread, NULL, accept_streams, &listener);
	getchar();
	for (long long turn = 0, began = now();; turn++) {
		long long early = began + turn * 1000000 / rate / MOST_STREAMS - now();
		if (early > 0)
			usleep(early < 500 ? 500 : early);
		SSL *stream = streams[turn % MOST_STREAMS];
		char event[EVENT_BYTES + 16];
		if (stream && SSL_write(stream, event,
					sprintf(event, "%x\r\ndata: @%-*lld\n\n\r\n", EVENT_BYTES, EVENT_BYTES - 9, now())) <= 0) {
			close(SSL_get_fd(stream));
			SSL_free(stream);
			streams[turn % MOST_STREAMS] = NULL;
		}
	}
}

static void read_streams(const char *name, int count, double seconds)
{
	static int delays[MOST_DELAYS];
	int watched = epoll_create1(0), seen = 0;
	context = SSL_CTX_new(TLS_client_method());
	for (int i = 0; i < count; i++) {
		int fd = socket(peer->ai_family, SOCK_STREAM, 0);
		SSL *stream = secure(fd);
		int length = sprintf(buffer, "GET /events HTTP/1.1\r\nHost: %s\r\n\r\n", name);
		if (connect(fd, peer->ai_addr, peer->ai_addrlen) || !SSL_set_tlsext_host_name(stream, name) ||
		    SSL_connect(stream) != 1 || SSL_write(stream, buffer, length) != length ||
		    SSL_read(stream, buffer, 12) != 12 || memcmp(buffer, HEAD, 12))
			errx(1, "stream %d was refused", i);
		fcntl(fd, F_SETFL, O_NONBLOCK);
		epoll_ctl(watched, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .ptr = stream } });
	}
	epoll_ctl(watched, EPOLL_CTL_ADD, 0, &(struct epoll_event){ EPOLLIN | EPOLLONESHOT });
	puts("open");
	fflush(stdout);
	for (long long from = -1, length = seconds * 1e6; from < 0 || now() < from + length;) {
		struct epoll_event ready[256];
		for (int i = epoll_wait(watched, ready, 256, 100); i-- > 0;) {
			SSL *stream = ready[i].data.ptr;
			if (!stream) {
				from = now();
				continue;
			}
			int size = SSL_read(stream, buffer, sizeof(buffer) - 1);
			if (size <= 0 && SSL_get_error(stream, size) != SSL_ERROR_WANT_READ)
				errx(1, "a stream was cut");
			buffer[size > 0 ? size : 0] = 0;
			/* A time that is split between two reads has no space after it, and is passed over. */
			for (char *at = buffer; from >= 0 && (at = strchr(at, '@'));) {
				long long sent = strtoll(at + 1, &at, 10);
				if (*at == ' ' && seen < MOST_DELAYS)
					delays[seen++] = now() - sent;
			}
		}
	}
	for (int i = 0; i < seen; i++)
		printf("%d ", delays[i]);
	puts("");
	fflush(stdout);
	while (getchar() != EOF)
		;
}

int main(int argc, char **argv)
{
	if (argc != 6 || getaddrinfo(argv[2], argv[3], &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &peer))
		errx(2, "usage: see the top of streams.c");
	signal(SIGPIPE, SIG_IGN);
	if (!strcmp(argv[1], "serve"))
		serve(argv[4], atoi(argv[5]));
	alarm(PATIENCE);
	read_streams(argv[2], atoi(argv[4]), atof(argv[5]));
	return 0;
}
