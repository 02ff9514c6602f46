# @package _global_
reader: pyav
