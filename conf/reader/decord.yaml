# @package _global_
reader: decord
