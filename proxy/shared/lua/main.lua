-- A replica whose lease is gone must join again, and what an abandoned connection still sends is void.
local first, known = cjson.decode(ARGV[4]), count(sessions, replica)
if known ~= session and not (first[1] == 'join' and known < session) then
  return redis.error_reply('LEASE it has no lease for this replica')
end

local results = {}
for place = 4, #ARGV do
  local step = place == 4 and first or cjson.decode(ARGV[place])
  local result = steps[step[1]](unpack(step, 2))
  results[place - 3] = result == nil or result
end
if #events > 0 then
  redis.call('PUBLISH', channel, cjson.encode(events))
end
return cjson.encode(results)
