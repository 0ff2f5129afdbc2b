// Preloaded into a process, it notes where that tries to connect, and refuses all but loopback.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>

namespace {

bool note(const std::string& target, bool local) {
  const std::string line = (local ? "loopback" : target) + "\n";
  const int log = open(getenv("FENCE_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
  return (write(log, line.data(), line.size()), close(log), local);
}

bool allowed(const sockaddr* address, socklen_t size) {
  char host[NI_MAXHOST];
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
      getnameinfo(address, size, host, sizeof host, nullptr, 0, NI_NUMERICHOST)) {
    return true;
  }
  const std::string text = host;
  return note(text, text == "::1" || text.starts_with("127.") || text.starts_with("::ffff:127."));
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" int connect(int socket, const sockaddr* address, socklen_t size) {
  return allowed(address, size) ? REAL(connect)(socket, address, size) : (errno = ENETUNREACH, -1);
}

extern "C" ssize_t sendto(int socket, const void* data, size_t length, int flags,
                          const sockaddr* address, socklen_t size) {
  return allowed(address, size) ? REAL(sendto)(socket, data, length, flags, address, size)
                                : (errno = ENETUNREACH, -1);
}

// The resolver's own packets do not pass through the two above.
extern "C" int getaddrinfo(const char* name, const char* port, const addrinfo* hints,
                           addrinfo** found) {
  char own[256] = {};
  gethostname(own, sizeof own - 1);
  in6_addr number;
  const std::string text = name ? name : "localhost";
  const bool local = text == "localhost" || text == own || inet_pton(AF_INET, name, &number) ||
                     inet_pton(AF_INET6, name, &number);
  return local || note(text, false) ? REAL(getaddrinfo)(name, port, hints, found) : EAI_NONAME;
}
