/* Prints the addresses of a name. Built with musl, whose resolver differs from glibc's. */
#include <netdb.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	struct addrinfo *found, hints = { .ai_socktype = SOCK_STREAM };
	char text[64];

	if (argc != 2 || getaddrinfo(argv[1], NULL, &hints, &found))
		return 1;
	for (; found; found = found->ai_next)
		if (!getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST))
			puts(text);
	return 0;
}
