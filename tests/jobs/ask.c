// Asks the status socket of that name as `rucx status` does, without that program's own checks, and prints the answer.
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char answer[4096];
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    strncpy(address.sun_path + 1, argv[argc - 1], sizeof address.sun_path - 2);
    if (connect(fd, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1)))
        return 1;
    send(fd, "", 1, MSG_NOSIGNAL);
    for (ssize_t count; (count = read(fd, answer, sizeof answer)) > 0;)
        if (write(1, answer, count) != count) return 1;
}
