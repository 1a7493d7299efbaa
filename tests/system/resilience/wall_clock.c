/* Preloaded, this moves the wall clock of a process by the seconds in the file $WALL_CLOCK_SHIFT. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
	int result = syscall(SYS_clock_gettime, clock, now);
	char text[32] = "";

	if (clock == CLOCK_REALTIME) {
		int file = open(getenv("WALL_CLOCK_SHIFT"), O_RDONLY | O_CLOEXEC);
		if (read(file, text, sizeof(text) - 1) > 0)
			now->tv_sec += atol(text);
		close(file);
	}
	return result;
}
