defaults:
  - /defaults/net@_here_
