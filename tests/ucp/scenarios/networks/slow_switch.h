#pragma once
#include <linux/ethtool.h>
#include <linux/if_tun.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

// A switch whose ports report 1 Gb/s, where those of plug report 10. It is a tap device that stays open.
static void add_slow_switch(void) {
    struct ifreq request = {.ifr_name = "slow", .ifr_flags = IFF_TAP | IFF_NO_PI};
    SYSTEM(ioctl(open("/dev/net/tun", O_RDWR), TUNSETIFF, &request));
    struct ethtool_cmd link = {.cmd = ETHTOOL_SSET, .speed = 1000, .duplex = DUPLEX_FULL};
    request.ifr_data = (void *)&link;
    SYSTEM(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request));
    shell("ip link set dev slow up");
}

// Joins hosts a (192.168.0.1) and b (192.168.0.2) by that switch, and by a routed fabric of 10 Gb/s (10.1.1.2 and 10.1.2.2).
static void add_slow_and_fast_network(void) {
    add_slow_switch();
    shell("n=0; for host in a b; do n=$((n + 1))\n"
          "  plug $host data0 10.1.$n.2/24 leaf$n; plug spine eth$n 10.1.$n.1/24 leaf$n\n"
          "  on $host ip route add 10.1.0.0/16 via 10.1.$n.1\n"
          "  ip link add link slow name mgmt0 netns $host type macvlan mode bridge\n"
          "  on $host ip address add 192.168.0.$n/24 dev mgmt0; on $host ip link set dev mgmt0 up\n"
          "  test $(on $host cat /sys/class/net/mgmt0/speed) = 1000\n"
          "done\n"
          "on spine sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'; sleep 1");
}
