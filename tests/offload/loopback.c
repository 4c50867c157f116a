// Gives any llama.cpp program two GPUs, if $GGML_BACKEND_PATH names this library.
//
// They are the CPU behind llama.cpp's RPC server. That serves one client at a time and asks for no
// password, so each process starts its own, on loopback.

#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

#include "ggml-rpc.h"

// The shell ends the server once its input closes, however this process ends.
static const char *SERVER =
    "GGML_BACKEND_PATH='%1$s/libggml-rpc.so' '%1$s/ggml-rpc-server' --host 127.0.0.1 --port %2$d "
    "--device CPU,CPU --threads 1 </dev/null >>\"${RPC_LOG:-/dev/null}\" 2>&1 & read line; kill $!";

static struct sockaddr_in free_address(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bind(probe, (struct sockaddr *)&address, size);
    getsockname(probe, (struct sockaddr *)&address, &size);
    close(probe);
    return address;
}

static bool listens(struct sockaddr_in address) {
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool connected = !connect(probe, (struct sockaddr *)&address, sizeof address);
    close(probe);
    return connected;
}

ggml_backend_reg_t ggml_backend_init(void) {
    static char endpoint[32];
    if (!*endpoint) {
        struct sockaddr_in address = free_address();
        char command[8192];
        snprintf(command, sizeof command, SERVER, FOLDER, ntohs(address.sin_port));
        if (!popen(command, "we")) return NULL;
        for (int tries = 0; tries < 1000 && !listens(address); tries++) usleep(10000);
        snprintf(endpoint, sizeof endpoint, "127.0.0.1:%d", ntohs(address.sin_port));
    }
    return ggml_backend_rpc_add_server(endpoint);
}
