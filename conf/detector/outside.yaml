defaults:
  - /defaults/outside@_here_
