/* Preloaded, this is a file system without locks. */
#include <errno.h>

int flock(int descriptor, int operation) { return errno = ENOLCK, -1; }
