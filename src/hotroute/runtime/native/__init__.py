"""libhotroute, which runs plans with no Python, and its C and C++ headers. docs/guide/cpp.md describes them."""
