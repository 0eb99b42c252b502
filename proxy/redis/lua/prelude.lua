-- These files are joined into one script. A call carries a replica's next steps, and is atomic as a whole.

local channels, replica, session = ARGV[1], ARGV[2], tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- By name. One that grants anything answers false while the state is being rebuilt.
local steps = {}
-- Each gives back one kind of thing that a replica holds.
local releasers = {}
local events = {}

local function key(...)
  return 'llmflow:' .. table.concat({ ... }, ':')
end

-- Keeps no zeros, so that an idle cluster leaves no counts behind.
local function add(hash, field, amount)
  if redis.call('HINCRBY', hash, field, amount) == 0 then
    redis.call('HDEL', hash, field)
  end
end

local function count(hash, field)
  return tonumber(redis.call('HGET', hash, field)) or 0
end

local function pop(hash, field)
  local stored = redis.call('HGET', hash, field)
  if stored then
    redis.call('HDEL', hash, field)
    return cjson.decode(stored)
  end
end

local function opens_in()
  return math.max(0, (tonumber(redis.call('GET', key('opens_at'))) or 0) - now)
end

local function publish(topic, event)
  events[#events + 1] = { topic, event }
end

steps.publish = publish

-- Its answer shows that all steps before it have been taken.
function steps.ping() end
