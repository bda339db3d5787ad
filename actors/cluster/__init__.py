"""The private Ray and its reaper, the network, and every use of Ray's private API."""
